from parts import layer

model, batch = layer.model, layer.batch
