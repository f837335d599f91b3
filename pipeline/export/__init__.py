"""Taking a built dataset elsewhere: into the formats of other tools, or to the Hugging Face Hub."""
