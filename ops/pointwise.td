// Ops that work on each element alone. Until broadcasts are resolved, operands broadcast as in
// NumPy.
//
// A row of the tables gives an op's scalar code, in terms of the Scalars `s` and the operands' values
// `x`, `y` and `z`, and then a gradient for each operand, in terms of the operand tensors, the result
// `r` and its gradient `g`. At ties and kinks they choose as PyTorch does.

include "ops/core/interfaces.td"

class PointwiseOp<string mnemonic, string takes, string scalar, list<string> gradients, int cost,
                  list<Trait> traits = []>
    : Primitive<mnemonic, [Pointwise, AxisWise, Implements<Differentiable>, Implements<Shardable>,
                           Implements<Simplifiable>, Implements<Elemental, ["elementCost"]>] # traits> {
  let definitions = [{
    void $cppClass::inferShapes(ShapeInference& s) { inferPointwise(s, *this, Takes::}] # takes # [{); }
    ShardingRule $cppClass::shardingRule() { return pointwiseRule(*this); }
    Tensor $cppClass::simplify(Builder& b) { return simplifyPointwise(b, *this); }
    int64_t $cppClass::elementCost() { return }] # cost # [{; }
    ::mlir::Value $cppClass::emitElement(Emitter& e, ::llvm::ArrayRef<Size> index) {
      [[maybe_unused]] auto [s, x, y, z] = scalarOperands(e, *this, index);
      return }] # scalar # [{;
    }
    Tensor $cppClass::gradient(Builder& b, unsigned operand, Tensor g) {
      [[maybe_unused]] const auto [r, x, y, z] = tensorOperands(b, *this);
  }] # !interleave(!foreach(i, !range(gradients),
                            "if (operand == " # i # ") return " # gradients[i] # ";\n"), "") # [{
      return {};
    }
  }];
}

class Unary<string mnemonic, string takes, string scalar, string gradient = "{}", int cost = 1,
            list<Trait> traits = []>
    : PointwiseOp<mnemonic, takes, scalar, [gradient], cost, traits> {
  let arguments = (ins Tensor:$operand);
}

class Binary<string mnemonic, string takes, string scalar, list<string> gradients = ["{}"],
             int cost = 1, list<Trait> traits = []>
    : PointwiseOp<mnemonic, takes, scalar, gradients, cost, traits> {
  let arguments = (ins Tensor:$lhs, Tensor:$rhs);
}

// A function of the math dialect. Its cost keeps it from being computed twice.
class Function<string mnemonic, string op, string gradient, list<Trait> traits = []>
    : Unary<mnemonic, "Floats", "e.make<::mlir::math::" # op # "Op>(x)", gradient, 16, traits>;

class Rounding<string mnemonic, string op>
    : Unary<mnemonic, "Floats", "e.make<::mlir::math::" # op # "Op>(x)", "fullLike(g, 0)">;

def NegOp : Unary<"neg", "Numbers", "s.negate(x)", "-g", 1, [Exact]>;
def AbsOp : Unary<"abs", "Numbers", "s.abs(x)", "g * sign(x)", 1, [Exact]>;
def ReluOp : Unary<"relu", "Numbers", "s.select(s.less(x, s.constant(0)), s.constant(0), x)",
                   "select(lessEqual(r, 0), 0, g)", 1, [Exact]>;
def SigmoidOp : Unary<"sigmoid", "Floats", "emitSigmoid(e, s, x)", "g * (1 - r) * r", 20>;
def RsqrtOp : Unary<"rsqrt", "Floats", "s.divide(s.constant(1), e.make<::mlir::math::SqrtOp>(x))",
                    "g * -0.5 * (r * r * r)", 16>;

def SqrtOp : Function<"sqrt", "Sqrt", "g / (2 * r)">;
def ExpOp : Function<"exp", "Exp", "g * r">;
def Expm1Op : Function<"expm1", "ExpM1", "g * (r + 1)">;
def LogOp : Function<"log", "Log", "g / x">;
def Log1pOp : Function<"log1p", "Log1p", "g / (x + 1)">;
def SinOp : Function<"sin", "Sin", "g * cos(x)">;
def CosOp : Function<"cos", "Cos", "g * -sin(x)">;
def TanOp : Function<"tan", "Tan", "g * (1 + r * r)">;
def AsinOp : Function<"asin", "Asin", "g * rsqrt(1 - x * x)">;
def AcosOp : Function<"acos", "Acos", "g * -rsqrt(1 - x * x)">;
def TanhOp : Function<"tanh", "Tanh", "g * (1 - r * r)", [Implements<Canonicalizable>]>;
def AsinhOp : Function<"asinh", "Asinh", "g * rsqrt(x * x + 1)">;
def AcoshOp : Function<"acosh", "Acosh", "g * rsqrt(x * x - 1)">;
def ErfOp : Function<"erf", "Erf", "g * (exp(-(x * x)) * kErfSlope)", [Implements<Canonicalizable>]>;
def ErfcOp : Function<"erfc", "Erfc", "g * (exp(-(x * x)) * -kErfSlope)">;

// GELU with tanh and with erf, which a pattern makes of their parts. The second op of each is a
// gradient `lhs` times the slope at `rhs`.
def GeluOp : Unary<"gelu", "Floats", "emitGelu(e, x)", "b.apply<GeluGradientOp>({g, x})", 22>;
def GeluGradientOp : Binary<"gelu_gradient", "Floats", "emitGeluGradient(e, x, y)",
                            ["b.apply<GeluGradientOp>({g, y})", "g * x * geluCurvature(y)"], 32>;
def ErfGeluOp : Unary<"erf_gelu", "Float32", "emitErfGelu(e, x)",
                      "b.apply<ErfGeluGradientOp>({g, x})", 22>;
def ErfGeluGradientOp
    : Binary<"erf_gelu_gradient", "Float32", "emitErfGeluGradient(e, x, y)",
             ["b.apply<ErfGeluGradientOp>({g, y})", "g * x * erfGeluCurvature(y)"], 32>;

def FloorOp : Rounding<"floor", "Floor">;
def CeilOp : Rounding<"ceil", "Ceil">;
def RoundOp : Rounding<"round", "RoundEven">;
def TruncOp : Rounding<"trunc", "Trunc">;

def AddOp : Binary<"add", "Anything", "s.combine(Reduction::Sum, x, y)", ["g", "g"], 1,
                   [Addition, Implements<Tunable>]>;
def SubOp : Binary<"sub", "Numbers", "s.subtract(x, y)", ["g", "-g"]>;
def MulOp : Binary<"mul", "Anything", "s.combine(Reduction::Product, x, y)", ["g * y", "g * x"]>;
// lhs * rhs, of which only lhs gets a gradient. Unlike a detached factor, rhs still counts where that
// gradient is differentiated.
def SlopedOp : Binary<"sloped", "Floats", "s.combine(Reduction::Product, x, y)", ["g * y", "{}"]>;
def DivOp : Binary<"div", "Numbers", "s.divide(x, y)", ["g / y", "-g * (r / y)"], 8>;
def RemOp : Binary<"rem", "Numbers", "s.remainder(x, y)", ["g", "-g * trunc(x / y)"], 16>;
def PowOp : Binary<"pow", "Floats", "e.make<::mlir::math::PowFOp>(x, y)",
                   ["select(equal(y, 0), 0, g * (y * pow(x, y - 1)))",
                    "select(equal(x, 0) & lessEqual(0, y), 0, g * (r * log(x)))"], 64>;
def Atan2Op : Binary<"atan2", "Floats", "e.make<::mlir::math::Atan2Op>(x, y)",
                     ["g * y * inverseSquare(x, y)", "g * -x * inverseSquare(x, y)"], 64>;
def CopySignOp : Binary<"copysign", "Floats", "e.make<::mlir::math::CopySignOp>(x, y)",
                        ["select(equal(x, 0), 0, g * (r / x))", "fullLike(g, 0)"]>;
def MaximumOp : Binary<"maximum", "Anything", "s.combine(Reduction::Max, x, y)",
                       ["shareOfLarger(g, x, y)", "shareOfLarger(g, y, x)"], 2, [Exact]>;
def MinimumOp : Binary<"minimum", "Anything", "s.combine(Reduction::Min, x, y)",
                       ["shareOfLarger(g, y, x)", "shareOfLarger(g, x, y)"], 2, [Exact]>;

def AndOp : Binary<"and", "Integers", "e.make<::mlir::arith::AndIOp>(x, y)">;
def OrOp : Binary<"or", "Integers", "e.make<::mlir::arith::OrIOp>(x, y)">;
def XorOp : Binary<"xor", "Integers", "e.make<::mlir::arith::XOrIOp>(x, y)">;
def ShiftLeftOp : Binary<"shift_left", "Integers", "s.shiftLeft(x, y)">;
def ShiftRightOp : Binary<"shift_right", "Integers", "s.shiftRight(x, y)">;

def EqualOp : Binary<"equal", "Comparison", "s.equal(x, y)">;
def NotEqualOp : Binary<"not_equal", "Comparison", "s.notEqual(x, y)">;
def LessOp : Binary<"less", "Comparison", "s.less(x, y)">;
def LessEqualOp : Binary<"less_equal", "Comparison", "s.lessEqual(x, y)">;

// 64 random bits for a key and a counter.
def RandomBitsOp : Binary<"random_bits", "Int64", "emitSplitMix(e, x, y)", ["{}"], 16,
                          [Implements<Random>]>;

def CastOp : Unary<"cast", "Cast", "s.cast(x, getType().getElement())", "cast(g, x.element())", 1,
                   [Conversion]>;

// The int16 that counts float32's steps from `rhs`, which is `lhs` rounded to bfloat16, to `lhs`. And
// the float32 that lies `rhs` such steps from `lhs`. Only a tie that was rounded down loses one.
def StepsBetweenOp : Binary<"steps_between", "Cast", "emitStepsBetween(e, x, y)", ["{}"], 2,
                            [ComputedOnce]>;
def AddStepsOp : Binary<"add_steps", "Floats", "emitAddSteps(e, x, y)", ["{}"], 2>;

def SelectOp : PointwiseOp<"select", "Selection", "s.select(x, y, z)",
                           ["{}", "select(x, g, 0)", "select(x, 0, g)"], 1, [MovesElements]> {
  let arguments = (ins Tensor:$condition, Tensor:$chosen, Tensor:$otherwise);
}

def CheckOp : PointwiseOp<"check", "Int64", "emitCheck(e, x, getLower(), getUpper())", ["{}"], 2,
                          [ComputedOnce, MayFail, Implements<Checking>]> {
  let summary = "Its operand. The step fails if an element is outside [lower, upper)";
  let arguments = (ins Tensor:$operand, StrAttr:$what, SizeAttr:$lower, SizeAttr:$upper,
                       OptionalAttr<StrArrayAttr>:$inputs, OptionalAttr<StrAttr>:$message);
}
