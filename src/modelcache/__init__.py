"""Models as plain files, served from a verified, content-addressed cache."""
