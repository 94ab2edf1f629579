"""`tp.compile`: compiles a model in parts, so that Dynamo traces each kind of block once.

entry      the public function
structure  finds the repeated blocks, and the code around them that is worth compiling
running    runs each of those parts
"""
