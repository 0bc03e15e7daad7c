"""What the package knows of other libraries, and every private name that it takes from them."""
