"""One codec for each wire protocol. What a codec does not understand, it hands back."""
