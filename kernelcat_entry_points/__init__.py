"""What vLLM and SGLang load at every start, to learn the name of kernelcat's backend.

It stands beside `kernelcat`, whose import declares every op and takes a third of a second. An engine that has not asked
for the backend therefore never imports `kernelcat`.
"""
