"""FlatBuffers tables, each declared once as a dataclass and read and written from that."""
