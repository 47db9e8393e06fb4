"""LoRA adapters: where they come from, which a cell serves, and which a group's ranks hold."""
