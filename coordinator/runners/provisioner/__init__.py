"""`coordinator provisioner`: starts runners where there is demand, and stops what is left over."""
