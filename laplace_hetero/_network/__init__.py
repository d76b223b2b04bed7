"""Running and differentiating the user's model without ever writing into it."""
