"""Several cards as one device: tensor parallel, or split by layers."""
