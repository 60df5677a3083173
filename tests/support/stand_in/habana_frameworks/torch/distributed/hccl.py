"""accelerate imports this to register the backend, which the package above has done."""
