"""From a chat record to the token ids that a server will see, and back."""
