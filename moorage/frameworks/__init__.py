"""What the callbacks for Lightning and for Hugging Face's Trainer share."""
