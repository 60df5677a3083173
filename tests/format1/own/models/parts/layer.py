model = batch = None
