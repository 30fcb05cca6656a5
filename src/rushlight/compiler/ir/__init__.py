"""What the compiler reasons about: symbolic integers, expressions and graphs."""
