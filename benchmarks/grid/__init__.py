"""The serving grid: real models' attention layers, by the steps that an engine takes. See ../README.md."""
