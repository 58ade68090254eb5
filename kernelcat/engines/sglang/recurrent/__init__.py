"""The recurrent layers of a hybrid model, which SGLang calls linear attention. `hybrid` puts them on our ops."""
