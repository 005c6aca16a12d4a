"""The stand-ins themselves. The finder has Python import them as top-level packages, under the originals' names."""
