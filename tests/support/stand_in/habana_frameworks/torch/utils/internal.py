def is_lazy():
    return False
