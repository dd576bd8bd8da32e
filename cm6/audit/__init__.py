"""An independent check of a curriculum.

It is written from docs/formats.md and shares no logic with the builder: not the entry type, not the layout's
constants, not the decoder. A mistake would have to be made twice to pass.
"""
