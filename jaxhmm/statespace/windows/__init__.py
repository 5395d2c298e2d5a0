"""How a long path is cut into windows, and how any algorithm is run over them."""
