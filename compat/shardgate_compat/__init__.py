"""What runs inside an environment under test. Importing this package does not import torch."""
