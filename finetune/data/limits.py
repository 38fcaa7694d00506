"""These limits on a row are far above real use. They keep a damaged file from taking all the memory."""

ROW_CHARACTERS = 32_000_000
"""The size of a row as it is stored, with any images inside it."""
CONVERSATION_CHARACTERS = 8_000_000
MESSAGES = 100_000
NESTING = 64
VALUES = 1_000_000
"""The number of lists, objects and their entries in one row."""
IMAGE_BYTES = 64_000_000
"""The size of a downloaded image."""
WORKBOOK_BYTES = 200_000_000
"""The size of an `.xlsx` file once it is unzipped."""

ROW_TOO_LARGE = f"the row is over the limit of {ROW_CHARACTERS:,} characters. Split it, and keep images in files."
