"""Ops, specs and the selector: plain data and rules, with no tensor library behind them."""
