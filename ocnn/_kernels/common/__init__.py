"""Device code that the convolution and the norm share."""
