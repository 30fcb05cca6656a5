"""The third stage: renders a plan as LLVM IR, and that as object code. It decides nothing."""
