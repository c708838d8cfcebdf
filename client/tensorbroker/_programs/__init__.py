"""What is done with whole functions and sets of tensors: compiling, gradients, publishing, files, profiles."""
