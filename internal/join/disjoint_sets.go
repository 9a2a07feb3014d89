package join

// disjointSets is a union-find structure whose roots are the lowest members.
type disjointSets []int

func newDisjointSets(n int) disjointSets {
	s := make(disjointSets, n)
	for i := range s {
		s[i] = i
	}
	return s
}

func (s disjointSets) findRoot(i int) int {
	for s[i] != i {
		s[i], i = s[s[i]], s[s[i]]
	}
	return i
}

func (s disjointSets) union(a, b int) {
	a, b = s.findRoot(a), s.findRoot(b)
	s[max(a, b)] = min(a, b)
}

func (s disjointSets) unionAll(members []int) {
	for _, m := range members {
		s.union(members[0], m)
	}
}

// areDisjoint reports whether no two members are in one set.
func (s disjointSets) areDisjoint(members []int) bool {
	seen := make(map[int]bool, len(members))
	for _, m := range members {
		seen[s.findRoot(m)] = true
	}
	return len(seen) == len(members)
}

func (s disjointSets) roots() []int {
	roots := make([]int, len(s))
	for i := range s {
		roots[i] = s.findRoot(i)
	}
	return roots
}
