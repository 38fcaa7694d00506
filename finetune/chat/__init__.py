"""From messages and images to token ids and pixels, as each family expects them."""
