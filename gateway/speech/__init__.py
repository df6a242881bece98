"""These modules cut a recording into clips, and turn Whisper's tokens for each into a transcript."""
