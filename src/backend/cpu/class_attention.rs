//! A transformer's last attention, with the linear layer before it, where only the class token's result is read.
//!
//! Products associate, so the keys and values never need to exist. A head's query goes back through the keys' weights
//! to meet the tokens themselves, and the values' weights are applied once, to the tokens' weighted mean.

use super::attention::softmax;
use super::buffer::AlignedBuffer;
use super::gemm::ROW_PITCH;
use super::isa::Isa;
use super::math::{Math, add_products, add_weighted_rows};
use super::team;
use crate::model::graph::Window;
use crate::plan::{Operator, Plan, Step};

pub(super) struct ClassAttention {
    isa: Isa,
    /// `[query, key, value][head][head_size][channels]`
    weights: AlignedBuffer,
    bias: Vec<f32>,
    head_size: usize,
}

impl ClassAttention {
    /// Whether it can stand for the step `first` and the next.
    pub fn suits(plan: &Plan, first: usize) -> bool {
        let [linear, attention, later @ ..] = &plan.steps[first..] else { return false };
        let (Operator::Conv(conv), Operator::Attention { .. }) = (&linear.operator, &attention.operator) else {
            return false;
        };
        // A shortcut or an adapter's routes would be a second input.
        let is_plain = linear.inputs.len() == 1
            && conv.activation.is_none()
            && (conv.filters[0].window, conv.filters[0].groups) == (Window::POINT, 1)
            && !linear.inputs[0].is_image();
        let takes_class = |step: &Step| matches!(&step.operator, Operator::Select { tokens, .. } if tokens == &[0]);
        is_plain
            && attention.inputs == [linear.output]
            && !plan.is_needed_after(linear.output, first + 2)
            && !plan.outputs.contains(&attention.output)
            && later.iter().filter(|step| step.inputs.contains(&attention.output)).all(takes_class)
    }

    pub fn new(isa: Isa, linear: &Step, attention: &Step) -> Self {
        let (Operator::Conv(conv), &Operator::Attention { head_size }) = (&linear.operator, &attention.operator) else {
            unreachable!("the steps must suit it")
        };
        Self { isa, weights: AlignedBuffer::values_of(&conv.filters[0].weight), bias: conv.bias.clone(), head_size }
    }

    /// Writes only the first token of `output`.
    pub fn run(&self, tokens: &[f32], output: &mut [f32]) {
        team::for_each(output[..self.bias.len() / 3].chunks_mut(self.head_size).enumerate(), |(head, output)| {
            self.isa.with_math(
                #[inline(always)]
                |math| self.attend(math, head, tokens, output),
            );
        });
    }

    #[inline(always)]
    fn attend(&self, math: Math, head: usize, tokens: &[f32], output: &mut [f32]) {
        let (channels, size) = (self.weights.len() / self.bias.len(), self.head_size);
        let [(to_query, query_bias), (to_key, _), (to_value, value_bias)] = [0, 1, 2].map(|part| {
            let first = part * self.bias.len() / 3 + head * size;
            (&self.weights[first * channels..][..size * channels], &self.bias[first..][..size])
        });
        let mut query = query_bias.to_vec();
        add_products(to_query, &tokens[..channels], &mut query);
        query.iter_mut().for_each(|value| *value /= (size as f32).sqrt());
        // The keys' bias adds the same to every score, which softmax ignores.
        let (mut wanted, mut scores) = (vec![0.0; channels], [0.0; ROW_PITCH]);
        add_weighted_rows(math, to_key, &query, &mut wanted);
        add_products(tokens, &wanted, &mut scores);
        softmax(math, &mut scores, tokens.len() / channels);
        let mut mean = vec![0.0; channels];
        add_weighted_rows(math, tokens, &scores, &mut mean);
        output.copy_from_slice(value_bias);
        add_products(to_value, &mean, output);
    }
}

#[cfg(test)]
mod tests {
    use super::super::math::dot;
    use super::super::{CpuOperator, with_whole_team};
    use super::*;
    use crate::engine::Device;
    use crate::model::Model;
    use crate::model::builder::{Builder, Epilogue};
    use crate::model::graph::Activation;
    use crate::model::random::{distance, embeddings};
    use crate::model::schema::Op;

    const LINEAR: usize = 2;

    fn model(patches: usize, channels: usize, heads: usize, head_size: usize) -> Model {
        let (mut net, image) = Builder::new((patches, 1), 0);
        let x = net.conv(&image, channels, Window::POINT, 1, Epilogue::default());
        let tokens = net.tokens(&x, |_| None);
        let mixed = net.attention(&tokens, heads, head_size);
        let class = net.reduce(Op::ClassToken {}, &mixed);
        net.finish(&class)
    }

    #[test]
    fn it_gives_the_first_token_of_its_two_steps_on_any_set_and_any_threads() {
        let pools = [1, 5].map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
        let mut random = fastrand::Rng::with_seed(0);
        for (patches, channels, heads, head_size) in
            [(1, 8, 1, 32), (16, 72, 3, 56), (128, 192, 3, 64), (511, 24, 2, 128)]
        {
            let plan = Plan::new(model(patches, channels, heads, head_size).nodes());
            let (steps, width) = (&plan.steps[LINEAR..LINEAR + 2], heads * head_size);
            let mut tokens: Vec<_> = (0..(patches + 1) * channels).map(|_| 4.0 * random.f32() - 2.0).collect();
            for isa in Isa::present() {
                let run = |input: Vec<f32>, step: &Step| CpuOperator::new(step, isa).values(step, &[&input], 0);
                let expected = steps.iter().fold(tokens.clone(), run);
                let [alone, shared] = pools.each_ref().map(|pool| {
                    let mut found = vec![f32::NAN; width];
                    with_whole_team(pool, || ClassAttention::new(isa, &steps[0], &steps[1]).run(&tokens, &mut found));
                    found
                });
                let apart = distance(std::slice::from_ref(&alone), std::slice::from_ref(&expected));
                assert!(apart < 1e-5 * dot(&alone, &alone).sqrt(), "{patches} patches, {}: {apart}", isa.name());
                assert_eq!(alone, shared);
            }
            *tokens.last_mut().unwrap() = f32::INFINITY;
            let mut found = vec![0.0; width];
            ClassAttention::new(Isa::fastest(), &steps[0], &steps[1]).run(&tokens, &mut found);
            assert!(found.iter().all(|value| !value.is_finite()), "it hides an overflow");
        }
    }

    #[test]
    fn it_stands_in_only_where_nothing_else_is_read_and_the_embedding_stays() {
        let model = model(20, 40, 2, 64);
        let plan = Plan::new(model.nodes());
        let changed = |change: fn(&mut Plan)| {
            let mut plan = plan.clone();
            change(&mut plan);
            assert!(!ClassAttention::suits(&plan, LINEAR));
            plan
        };
        changed(|plan| plan.outputs.push(plan.steps[LINEAR].output));
        changed(|plan| plan.steps[LINEAR].inputs.push(plan.image));
        changed(|plan| plan.steps[LINEAR + 2].operator = Operator::Select { tokens: vec![1], as_vector: false });
        changed(|plan| {
            let Operator::Conv(conv) = &mut plan.steps[LINEAR].operator else { unreachable!() };
            conv.activation = Some(Activation::Relu);
        });
        let unfused = changed(|plan| plan.outputs.push(plan.steps[LINEAR + 1].output));
        assert!(ClassAttention::suits(&plan, LINEAR));
        let [found, expected] = [&plan, &unfused].map(|plan| embeddings(&model, plan, Device::Cpu, 3, 3));
        assert!(distance(&found, &expected) < 1e-5);
    }
}
