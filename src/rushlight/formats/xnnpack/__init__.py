"""The payload of an XNNPACK delegate: a graph of nodes over numbered values."""

BACKEND_ID = "XnnpackBackend"
