//! The order in which a graph's nodes can run.

/// The numbers below `count` in their own order, except that each comes after those that it `needs`.
///
/// In a cycle some must come too early, which is for the caller to find.
pub(super) fn after_needs<I: Iterator<Item = usize>>(count: usize, needs: impl Fn(usize) -> I) -> Vec<usize> {
    let (mut order, mut is_met) = (Vec::with_capacity(count), vec![false; count]);
    let mut waiting = Vec::new();
    for first in 0..count {
        if !std::mem::replace(&mut is_met[first], true) {
            waiting.push((first, needs(first)));
        }
        while let Some((node, unmet)) = waiting.last_mut() {
            match unmet.find(|&need| !std::mem::replace(&mut is_met[need], true)) {
                Some(need) => waiting.push((need, needs(need))),
                None => {
                    order.push(*node);
                    waiting.pop();
                }
            }
        }
    }
    order
}
