package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"monitord/internal/aggregate"
	"monitord/internal/codec"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/relay"
	"monitord/internal/servertest"
	"monitord/internal/sim"
	"monitord/internal/store"
)

const (
	clusterJob   = "cluster"
	ranksPerNode = 8
	// senderCount connections carry the envelopes of all nodes. Each node still has its own envelopes.
	senderCount = 16
)

// sender is the part of a node daemon that publishes.
type sender struct {
	outbox    *store.Store
	publisher *relay.Publisher
	// rounds holds each second's envelopes. They are encoded in advance, so
	// that simulation and aggregation take no CPU from the hub.
	rounds []store.Batch
}

// addEnvelope adds an envelope with one node's messages to round.
func (s *sender) addEnvelope(round int, messages [][]byte) error {
	for _, message := range messages {
		s.publisher.Add(clusterJob, message)
	}
	return s.publisher.Enqueue(&s.rounds[round], nil)
}

// measureBytes returns the encoded size of all rounds, and discards them.
func (s *sender) measureBytes() (bytes int64, err error) {
	for round := range s.rounds {
		err = errors.Join(err, s.outbox.Commit(&s.rounds[round]))
	}
	for _, queue := range s.outbox.Stats() {
		bytes += queue.Bytes
		err = errors.Join(err, s.outbox.Queue(queue.Name, store.Summaries).Clear())
	}
	return bytes, err
}

// cluster is a job's nodes.
type cluster struct {
	job     sim.Job
	senders []sender
	// sizeSampler receives a copy of the first node's envelopes, to measure their size.
	sizeSampler *sender
	// roundByStep is the round that completes each step.
	roundByStep []int
	// nodeFailureRound is the round from which the last node sends nothing, if not zero.
	nodeFailureRound int
	// summaryCount counts the step summaries that are sent.
	summaryCount int
}

func measureHub(t *trial) error { return t.runHub(0) }

// measureHubWithDeadNode measures a hub's peak memory: it buffers the other nodes' summaries until a dead node times out.
func measureHubWithDeadNode(t *trial) error { return t.runHub(6) }

// runHub sends a hub one step a second of a job with 200 collectives per rank and step.
func (t *trial) runHub(nodeFailureRound int) error {
	job := sim.Job{
		Seed: t.seed, TP: ranksPerNode, DP: t.size.choose(128, 1280), Layers: 20, Microbatches: 2, Reduction: sim.Sharded,
		Steps: 30, StepTime: time.Second, Start: time.Now(), Recording: sim.Recording{NoLaunches: true},
		Faults: []sim.Fault{{Kind: sim.Throttle, Ranks: []int{slowRank}, From: 22, Factor: 1.3}},
	}
	addr, err := servertest.FreeAddr()
	if err != nil {
		return err
	}
	d, err := t.startDaemon("hub", "--nats-listen", addr)
	if err != nil {
		return err
	}
	defer d.stop()

	senders := make([]sender, senderCount+1)
	for i := range senders {
		s, name := &senders[i], fmt.Sprint("sender", i)
		if s.outbox, err = store.Open(t.joinPath(name), store.DefaultSettings(), zap.NewNop()); err != nil {
			return err
		}
		defer s.outbox.Close()
		if s.publisher, err = relay.NewPublisher("nats://"+addr, name, relay.DefaultSettings(), s.outbox, zap.NewNop()); err != nil {
			return err
		}
		s.rounds = make([]store.Batch, job.Steps)
	}
	c := cluster{job: job, senders: senders[1:], sizeSampler: &senders[0], roundByStep: make([]int, job.Steps), nodeFailureRound: nodeFailureRound}
	if err := c.encodeRounds(); err != nil {
		return err
	}
	wireBytes, err := c.sizeSampler.measureBytes()
	if err != nil {
		return err
	}

	ctx, cancel := context.WithCancel(t.ctx)
	var publishers sync.WaitGroup
	defer publishers.Wait()
	defer cancel()
	for i := range senders {
		publishers.Go(func() { senders[i].publisher.Run(ctx) })
	}
	u, delay, err := c.sendRounds(t, d)
	if err != nil {
		return err
	}
	points, err := d.readStatistic("write", "pointReq")
	series, seriesErr := d.readStatistic("database", "numSeries")
	steps := int64(job.Steps)
	t.writeRow("`hub`, with InfluxDB", fmt.Sprintf("%d ranks, %d steps of 1 s, 200 collectives each", job.Ranks(), steps), u,
		fmt.Sprintf("%d µs of CPU and %d bytes on the wire a summary; alert %.2f s after the deciding step; %d points a second, %d series",
			u.cpu.Microseconds()/int64(job.Ranks())/steps, wireBytes/ranksPerNode/steps, delay.Seconds(), points/steps, series))
	return errors.Join(err, seriesErr)
}

// encodeRounds simulates the job and encodes its nodes' step summaries and progress messages.
func (c *cluster) encodeRounds() error {
	var (
		round        int
		nodeMessages [][]byte
		failure      error
		// endRound has a function for each rank, which adds its messages to nodeMessages.
		endRound []func()
	)
	run := c.job.Run(func(s *profile.Stream) {
		var rankMessages []model.Message
		source := model.Source{Job: clusterJob, Feed: profile.MsMonitor, Unit: fmt.Sprint("/profiles/cluster/msmonitor_", s.Origin.PID), Origin: s.Origin}
		isDead := func() bool {
			return c.nodeFailureRound > 0 && round >= c.nodeFailureRound && s.Origin.Rank >= c.job.Ranks()-ranksPerNode
		}
		aggregator := aggregate.New(s, func(d *model.StepSummary, _ []profile.Record) {
			if isDead() {
				return
			}
			rankMessages = append(rankMessages, model.Message{Source: source, Summary: d})
			if d.Step != profile.Unknown {
				c.roundByStep[d.Step] = round
				c.summaryCount++
			}
		})
		endRound = append(endRound, func() {
			if isDead() {
				return
			}
			if s.Finished {
				aggregator.Finish()
			}
			for _, m := range append(rankMessages, model.Message{Source: source, Progress: new(aggregator.Progress())}) {
				encoded, err := codec.Marshal(&m)
				nodeMessages, failure = append(nodeMessages, encoded), errors.Join(failure, err)
			}
			rankMessages = nil
		})
	})
	for ; failure == nil && run.Next(); round++ {
		for i := range len(endRound) / ranksPerNode {
			nodeMessages = nil
			for _, end := range endRound[i*ranksPerNode:][:ranksPerNode] {
				end()
			}
			failure = errors.Join(failure, c.senders[i%senderCount].addEnvelope(round, nodeMessages))
			if i == 0 {
				failure = errors.Join(failure, c.sizeSampler.addEnvelope(round, nodeMessages))
			}
		}
	}
	return failure
}

// sendRounds sends one round a second. It returns the hub's usage until InfluxDB has every
// step, and the latency from the scheduled time of the deciding round to the alert.
func (c *cluster) sendRounds(t *trial, d *daemon) (usage, time.Duration, error) {
	startTime := time.Now()
	getDueTime := func(round int) time.Time { return startTime.Add(time.Duration(round+1) * c.job.StepTime) }
	var seen map[string]observedAlert
	u, err := d.measureDuring(func() error {
		var group errgroup.Group
		for i := range c.senders {
			group.Go(func() (err error) {
				s := &c.senders[i]
				for round := 0; round < len(s.rounds) && err == nil; round++ {
					err = errors.Join(t.sleep(time.Until(getDueTime(round))), s.outbox.Commit(&s.rounds[round]))
				}
				return err
			})
		}
		group.Go(func() (err error) {
			seen, err = t.waitForAlerts(d, 1, 3*time.Minute)
			return err
		})
		return errors.Join(group.Wait(), t.waitForSteps(d, c.summaryCount))
	})
	current := seen[clusterJob]
	return u, current.time.Sub(getDueTime(c.roundByStep[current.step])), err
}

// readStatistic reads one of InfluxDB's internal counters.
func (d *daemon) readStatistic(module, name string) (int64, error) {
	result, err := d.influx.Query(fmt.Sprintf("SHOW STATS FOR '%s'", module))
	for _, series := range result {
		if column := slices.Index(series.Columns, name); column >= 0 {
			return parseInteger(series.Values[0][column]), nil
		}
	}
	return 0, errors.Join(err, fmt.Errorf("InfluxDB has no statistic %q", name))
}
