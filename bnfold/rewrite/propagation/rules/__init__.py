"""How each operator absorbs an affine map or commutes with it, with one module for each family."""
