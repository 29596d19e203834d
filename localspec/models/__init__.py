"""Model families, each written once as a function that records ops."""
