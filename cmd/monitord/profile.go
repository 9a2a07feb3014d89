package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"monitord/internal/probe"
)

type profileCommand struct {
	Dir  string        `arg:"" help:"The directory that was given to monitord exec."`
	Rank []int         `local:"" placeholder:"N" help:"The ranks to profile (default: all)."`
	Wait time.Duration `local:"" placeholder:"DURATION" help:"Wait this long for the traces, and print their paths."`
}

func (*profileCommand) Help() string {
	return `Examples:

    monitord profile /data/runs/llama
    monitord profile /data/runs/llama --rank 12,13 --wait 2m`
}

func (c *profileCommand) Run(ctx context.Context) error {
	request, err := probe.RequestWindow(c.Dir, c.Rank)
	if err != nil {
		return err
	}
	fmt.Printf("Requested a profile of steps %d to %d. The traces will be in %s/%s.\n",
		request.FirstStep, request.FirstStep+int64(request.StepCount)-1, c.Dir, probe.Subdirectory)
	if c.Wait <= 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, c.Wait)
	defer cancel()
	results, err := request.Wait(ctx)
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("some ranks did not respond within %v; the request remains in effect", c.Wait)
	}
	for _, result := range results {
		if result.Path != "" {
			fmt.Println(result.Path)
		} else {
			err = errors.Join(err, fmt.Errorf("rank %d was not profiled: %s", result.Rank, result.Refusal))
		}
	}
	return err
}
