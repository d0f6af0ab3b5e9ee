"""`--report`: what a run did, as JSON or as one self-contained page."""
