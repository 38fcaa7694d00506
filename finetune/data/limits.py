"""What a row may not exceed. Each is far above real use, and keeps a damaged file from taking all the memory."""

ROW_CHARACTERS = 32_000_000
"""Of a row as it is stored, with any images inside it."""
CONVERSATION_CHARACTERS = 8_000_000
MESSAGES = 10_000
NESTING = 64
VALUES = 1_000_000
"""Lists, objects and their entries in one row."""
IMAGE_BYTES = 64_000_000
"""Of a download."""

ROW_TOO_LARGE = f"the row is over the limit of {ROW_CHARACTERS:,} characters. Split it, and keep images in files."
