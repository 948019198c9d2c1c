"""What the end-to-end tests are made of. conftest.py offers these parts as fixtures."""
