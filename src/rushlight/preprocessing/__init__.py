"""What a file's properties say about its inputs and outputs: pictures in, labels out."""
