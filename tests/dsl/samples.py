"""Rule text that uses every construct of the grammar, formatted."""

ALL_CONSTRUCTS = '''\
import attention
import my-pack-2
import "4bit"

export ops Unary = Neg | Abs | com.microsoft.Gelu

export pattern chain(x) {
  case (Neg | Abs){1, 3}(link{0, 2}(Add{0, 1}{x, _}), **_)
  case p @ Cast?(const x: scalar, to=T) | (q @ (x: [_, *_]))  where x not in [1, -2.5]  hint x: float
}

operator acme.Gated(x, gate?, *others, alpha=1.0, mode="a#b") {
  x: floating
  return Mul(x, gate), x
}

export external operator Nms_TRT(boxes, count=9) {
  boxes: T[B, N, 4]
  returns int32[B, 1], T, [B]
}

fn no_arguments() = [-0, -0.0, --1, ~1e-05, 1e999, true, none, [], 1 - (2 - 3) - 4, 2 * (3 + 4) // 5 % 6]

fn choose(x) {
  let a, *b = x[1:]
  where not (a > 0 and b) or 0 <= a < b[0] <= 4 or a == b == 1
  return (a if b else x) if a else x[::2], x[:a:-1]
}

fn total(xs) =
  fold a, b in xs, xs from (sum = 0, last = none) {
    let t = sum + a
    return t, b, t
  }[0]

rule rewrite {
  const w: floating[_, 4]
  const v
  where v
  y, *_ = _(w, v, *[Relu(a) for a in rest], **attributes)
  *ys = [Mul(y, c) for c in cs]
  nonempty w, v
  let größe = [c for c, d in cs, cs if c != d]
  where größe
  y => y with {w = Neg(w), axis = -1}
  ys => cs
  matches "a"
  misses """b "c"
   d"""
}
'''
