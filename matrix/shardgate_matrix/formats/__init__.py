"""What Markdown, HTML and JUnit reports share. In each, what users wrote stays text."""
