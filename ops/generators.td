// Tensors that come from nothing. They cost no memory unless a library needs to read them.

include "ops/core/interfaces.td"

class Generator<string mnemonic, list<Trait> traits = []>
    : Primitive<mnemonic, [Implements<Elemental>, Implements<Shardable>] # traits>;

def ConstantOp : Generator<"constant"> {
  let summary = "One number everywhere";
  let arguments = (ins TypedAttrInterface:$value);
}

def SizeOp : Generator<"size", [Implements<Simplifiable>]> {
  let summary = "A size, as in the whole batch, everywhere";
  let arguments = (ins SizeAttr:$value);
}

def IotaOp : Generator<"iota"> {
  let summary = "0, 1, 2, ...";
}
