"""The energy of a model on its data, with its derivatives: what every algorithm works on."""
