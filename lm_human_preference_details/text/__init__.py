"""Reading rows, chat templates, cutting and batches. Of a model, it knows only the tokenizer."""
