"""The model under training: its weights, its optimizer, and sampling and learning with them."""
