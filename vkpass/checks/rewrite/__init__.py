"""`verify_rewrite`: a program before and after a change that no pass made."""
