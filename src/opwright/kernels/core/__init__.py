"""What every template is made of: launches, operands and their binding, strides, and the elementwise map."""
