"""LoRA on a frozen base, and PEFT's files."""
