"""Each operation, declared once: its checks, schema, fake and gradient."""
