"""Results as a person checks them."""
