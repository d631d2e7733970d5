"""Snapshots of `fit`, from which an elastic job resumes."""
