"""LoRA adapters, as PEFT and llama.cpp store them."""
