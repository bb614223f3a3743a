//! Gathering pointwise steps, and the row norm that they may follow, into one expression.
//!
//! All is seen from the root: a node joins in the form of the views through which the root reads it. Nodes are decided
//! from the youngest back, so all of a node's readers in the group are known before it is.

use super::Work;
use super::survey::Survey;
use crate::lazy::op::{self, Arg, Op};
use crate::lazy::value::View;
use crate::lazy::{Expression, Pointwise, RowNorm, Term};
use crate::ops::FLOATS;
use crate::{Binary, Scalar, Unary};

/// A view that the expression needs, and how it gets it.
struct Use {
    view: View,
    role: Role,
}

/// A number, or the index of a use.
type Operand = Result<usize, Scalar>;

enum Role {
    Undecided,
    Input,
    Step(Pointwise, Vec<Operand>),
    /// Of the rows, the weight and the bias.
    Norm(RowNorm, usize, [Option<usize>; 2]),
}

#[derive(Default)]
struct Gathering {
    uses: Vec<Use>,
    /// The uses that are computed, in the order in which they joined.
    computed: Vec<usize>,
    /// The entries that they are of.
    members: Vec<usize>,
}

fn is_step(op: &Op) -> bool {
    matches!(op, Op::Pointwise(..) | Op::Rows(_))
}

/// Whether an op is a step that reads another. One that stands alone is not worth the host's time for an expression.
pub(super) fn may_gather(survey: &Survey, op: &Op) -> bool {
    let mut follows = false;
    if is_step(op) {
        op.for_each_input(|input| {
            let entry = input.node.is_waiting().then(|| survey.find(input.node.id)).flatten();
            follows |= entry.is_some_and(|at| !survey.entries[at].is_claimed && is_step(&survey.entries[at].op));
        });
    }
    follows
}

/// The expression that ends at the entry `root`, and the other entries that it claims.
pub(super) fn gather(survey: &mut Survey, root: usize) -> (Work, Vec<usize>) {
    let (mut group, mut uses) = (Gathering::default(), Vec::new());
    group.use_of(View::whole(&survey.entries[root].node));
    let undecided = |used: &Use| matches!(used.role, Role::Undecided).then_some(used.view.node.id);
    while let Some(id) = group.uses.iter().filter_map(undecided).max() {
        uses.clear();
        uses.extend((0..group.uses.len()).filter(|&at| group.uses[at].view.node.id == id));
        let Some(index) = survey.find(id) else {
            uses.iter().for_each(|&at| group.uses[at].role = Role::Input);
            continue;
        };
        match group.admit(survey, index, &uses) {
            Ok(()) => survey.entries[index].is_claimed = true,
            Err(refusal) => {
                uses.iter().for_each(|&at| group.uses[at].role = Role::Input);
                survey.entries[index].refusal.get_or_insert(refusal);
            }
        }
    }
    (group.work(), group.members.split_off(1))
}

/// Whether a step costs less to repeat for every element than a launch of its own does.
fn is_cheap(op: Pointwise) -> bool {
    use {Binary::*, Pointwise as P};
    matches!(op, P::Binary(Add | Sub | Mul) | P::Unary(Unary::Neg) | P::Affine | P::Cast(_))
}

/// Whether a view of a norm's result takes each row once, whole, and along its last axis.
fn keeps_rows(view: &View) -> bool {
    let (form, whole) = (&view.form, &view.node.form);
    let (Some((&length, outer)), Some(&1)) = (form.shape.split_last(), form.strides.last()) else { return false };
    let steps_by_rows = |axis: usize| outer[axis] == 1 || form.strides[axis].is_multiple_of(length);
    whole.shape.last() == Some(&length)
        && (form.offset, form.len()) == (0, whole.len())
        && !form.is_broadcast()
        && (0..outer.len()).all(steps_by_rows)
}

fn fuses(op: &Op) -> bool {
    match op {
        Op::Pointwise(op, args) => op.fuses(&op::types(args)),
        Op::Rows(rows) => FLOATS.contains(&rows.rows.dtype()),
        _ => false,
    }
}

impl Gathering {
    fn use_of(&mut self, view: View) -> usize {
        self.uses.iter().position(|used| used.view.same(&view)).unwrap_or_else(|| {
            self.uses.push(Use { view, role: Role::Undecided });
            self.uses.len() - 1
        })
    }

    /// Takes in an entry at all its `uses`, or says why not. The root is always taken.
    fn admit(&mut self, survey: &Survey, index: usize, uses: &[usize]) -> Result<(), &'static str> {
        let (entry, known) = (&survey.entries[index], self.uses.len());
        let is_root = self.members.is_empty();
        if !is_root {
            self.check(survey, index, uses)?;
        }
        let roles: Option<Vec<Role>> = uses.iter().map(|&at| self.role(&entry.op, at)).collect();
        let computed = self.computed.len() + uses.len();
        let fits = computed <= Expression::MAX_STEPS && self.uses.len() - computed <= Expression::MAX_INPUTS;
        let Some(roles) = roles.filter(|_| fits) else {
            self.uses.truncate(known);
            return Err(if fits { "no strides express its reader's view" } else { "its reader's kernel is full" });
        };
        for (&at, role) in uses.iter().zip(roles) {
            self.uses[at].role = role;
        }
        self.computed.extend(uses);
        self.members.push(index);
        Ok(())
    }

    fn check(&self, survey: &Survey, index: usize, uses: &[usize]) -> Result<(), &'static str> {
        let (entry, root) = (&survey.entries[index], &survey.entries[self.members[0]]);
        if entry.is_claimed || !is_step(&entry.op) {
            return Err("its kernel can take no more steps");
        }
        if !fuses(&entry.op) || !fuses(&root.op) || root.node.form.is_empty() {
            return Err("generated kernels compute only in f32");
        }
        survey.check_private(index, &self.members)?;
        let mut views = uses.iter().map(|&at| &self.uses[at].view);
        let norm = self.uses.iter().find_map(|used| match used.role {
            Role::Norm(_, rows, [weight, bias]) => Some([Some(rows), weight, bias]),
            _ => None,
        });
        match *entry.op {
            _ if norm.into_iter().flatten().flatten().any(|read| uses.contains(&read)) => {
                Err("a norm takes it only from memory")
            }
            Op::Rows(_) if norm.is_some() => Err("its reader's kernel has a norm already"),
            Op::Rows(_) if uses.len() > 1 || !views.all(keeps_rows) => Err("its reader does not take it row by row"),
            Op::Pointwise(op, _) if !is_cheap(op) && views.any(|view| view.form.is_broadcast()) => {
                Err("its reader repeats it")
            }
            _ => Ok(()),
        }
    }

    /// How `op` computes the use `at`. Its operands become uses too.
    fn role(&mut self, op: &Op, at: usize) -> Option<Role> {
        let view = &self.uses[at].view;
        match op {
            Op::Pointwise(op, args) => {
                let args = view.args(args)?;
                let operand = |arg| match arg {
                    Arg::View(view) => Ok(self.use_of(view)),
                    Arg::Scalar(number) => Err(number),
                };
                Some(Role::Step(*op, args.into_iter().map(operand).collect()))
            }
            Op::Rows(norm) => {
                let rows = view.of(&norm.rows)?;
                let rows = self.use_of(rows);
                Some(Role::Norm(norm.norm, rows, norm.affine.clone().map(|vector| Some(self.use_of(vector?)))))
            }
            _ => None,
        }
    }

    fn work(&self) -> Work {
        let (mut expression, mut inputs) = (Expression::default(), Vec::new());
        let mut terms = vec![Term::Normed; self.uses.len()];
        for (used, term) in self.uses.iter().zip(&mut terms).filter(|(used, _)| matches!(used.role, Role::Input)) {
            *term = expression.input(used.view.dtype());
            inputs.push(used.view.clone());
        }
        for &at in self.computed.iter().rev() {
            let term = match &self.uses[at].role {
                Role::Step(op, operands) => {
                    let term = |operand: &Operand| operand.map_or_else(Term::Scalar, |at| terms[at]);
                    expression.push(*op, &operands.iter().map(term).collect::<Vec<_>>())
                }
                Role::Norm(norm, rows, affine) => {
                    let [weight, bias] = affine.map(|vector| vector.map(|at| terms[at]));
                    expression.norm(*norm, terms[*rows], weight, bias)
                }
                Role::Undecided | Role::Input => continue,
            };
            terms[at] = term.expect("the op was checked when it was recorded");
        }
        Work::Expression(expression, inputs)
    }
}
